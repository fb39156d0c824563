//! Logging each long wait for a server, as huggingface_hub does.

use std::time::Duration;

use pyo3::prelude::*;

pub fn log(message: &str, _: Duration) {
    let message = message.to_owned();
    let log = move |py: Python<'_>| {
        let logger = py.import("logging")?.call_method1("getLogger", ("ckpt",))?;
        logger.call_method1("warning", ("%s", message)).map(drop)
    };
    // On a thread of its own, since whoever has the GIL may be waiting for the network's threads.
    let _ = std::thread::Builder::new().spawn(|| drop(Python::try_attach(log)));
}
