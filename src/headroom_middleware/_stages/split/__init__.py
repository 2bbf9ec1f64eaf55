"""`split_text`: start a new block where an application's requests part, so that the shared part can be marked."""
