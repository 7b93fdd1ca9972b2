"""kvpack inside the frameworks that run models."""
