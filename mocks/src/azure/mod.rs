//! A fake of Azure.
