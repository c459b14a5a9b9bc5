"""Plain values and their files. Nothing here needs torch, a GPU or the extension."""
