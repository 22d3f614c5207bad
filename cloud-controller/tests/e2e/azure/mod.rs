//! What is particular to Azure.
