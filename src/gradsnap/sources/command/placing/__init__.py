"""Which of the golden's parameters a command's ranks hold, and which part of each, where no mapping says so."""
