"""How functions and the tools of servers become what a model can call."""
