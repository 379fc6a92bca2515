"""Each module has `explore(search)`, which attempts the plans that suit one kind of provider."""
