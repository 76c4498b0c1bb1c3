"""How the stages are called: flags, plug-ins, the commands that they suggest, and the demo."""
