"""Keep a watched command from changing the user's files. Imports no torch.

All that the command writes goes to a scratch folder, under one of two guards: a mount namespace with overlays
(`namespace`), or else Landlock with a shadow tree (`landlock`, `shadow`, `redirect`). The `keeper` starts the
command under one, and `inside` completes it in each Python process. Afterwards, `keeping` puts downloads and
prepared data in place. `supervising.Sandbox` ties these together.
"""
