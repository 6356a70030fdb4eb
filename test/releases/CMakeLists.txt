add_pytest(releases)
