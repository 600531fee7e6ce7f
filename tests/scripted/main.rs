//! The AWS and Prometheus clients against scripted replies, for faults that the real servers cannot be made to show.

mod aws;
mod aws_prices;
mod prometheus;
mod server;
