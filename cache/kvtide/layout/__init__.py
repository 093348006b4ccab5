"""A model's config, resolved once into groups and bytes."""
