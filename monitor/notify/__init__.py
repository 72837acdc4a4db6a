"""Delivers alert state changes to receivers through a transactional outbox."""
