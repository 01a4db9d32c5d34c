"""Routes each call to the silo that owns its target."""
