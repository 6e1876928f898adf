"""What every layer needs: input checks, random numbers, and a scope for users' code."""
