"""Any database that SQLAlchemy knows: a polled query, and a receiver of rows or alerts."""
