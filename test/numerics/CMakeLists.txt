add_pytest(numerics)
