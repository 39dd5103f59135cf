"""What a sweep and a learning curve compute."""
