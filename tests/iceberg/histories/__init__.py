"""Seeded histories against a real daemon, after each step of which pyiceberg must give the committed rows.

- `history`: the steps, on the table and on its model.
- `witness`: what Iceberg's readers are shown, and what they were shown earlier.
- `campaign`: playing seeds.
"""
