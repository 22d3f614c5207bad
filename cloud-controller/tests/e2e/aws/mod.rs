//! What is particular to AWS.
