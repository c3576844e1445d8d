"""A candidate's tensors under the golden's names, held shard by shard."""
