add_pytest(docs)
