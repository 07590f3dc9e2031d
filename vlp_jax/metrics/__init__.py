"""Evaluation measures that several systems share: retrieval recall, caption scores and classification scores."""
