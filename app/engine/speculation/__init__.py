"""Speculative decoding: a drafter proposes a sequence's next tokens, and one forward pass verifies them all.

Every token is still sampled by the request's sampler from the target model's logits. An accepted draft token
only means that the next row of logits is already there, so speculation changes no greedy or seeded text.
"""
