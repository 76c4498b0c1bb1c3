"""Users' files, read as rows. Nothing outside this folder knows a layout."""
