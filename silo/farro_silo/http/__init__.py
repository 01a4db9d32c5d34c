"""The HTTP API and the dashboard, which the silo serves on its only port."""
