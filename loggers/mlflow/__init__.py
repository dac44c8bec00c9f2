"""The way to MLflow: `logger` -> `journal` on disk -> `sender` process -> `delivery` -> `store`."""
