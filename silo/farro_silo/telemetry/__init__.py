"""The statistics that a silo records about its turns."""
