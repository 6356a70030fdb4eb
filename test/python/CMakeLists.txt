add_pytest(python)
