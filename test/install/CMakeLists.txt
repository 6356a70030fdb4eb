add_pytest(install)
