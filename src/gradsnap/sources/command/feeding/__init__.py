"""Give a command the golden's samples and random draws, where its layout gives it others."""
