//! Starting up: launchers, joining a job, meeting a service, and opening transports.

pub(crate) mod job;
pub(crate) mod joined;
pub(crate) mod service;
pub(crate) mod setup;
pub(crate) mod site;
pub(crate) mod standalone;
pub(crate) mod survey;
mod worker;
