"""Reads counts from the source database and keeps the stored counts synchronized with it."""
