add_pytest(sim)
