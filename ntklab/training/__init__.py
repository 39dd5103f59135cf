"""The one training routine: a `Plan` of what will exist, and the `Descent` that carries it out."""
