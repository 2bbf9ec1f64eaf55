"""The `headroom-middleware` command. Importing the middleware loads nothing from here."""
