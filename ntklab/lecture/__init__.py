"""The figures of C. Pehlevan's lecture 'Why doesn't the brain overfit?'."""
