//! A fake of AWS.
