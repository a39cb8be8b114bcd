"""Kafka, as an input of changes or events and as a receiver of alerts."""
