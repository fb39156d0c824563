//! The names in a pickle that are known to run code, or to reach anything that does.

use ckpt_pickle::{Graph, Node};

use super::builtins::global_name;
use crate::model::key;

/// Each is a function, or a module with all that is in it.
#[rustfmt::skip]
const DANGEROUS: &[&str] = &[
    // Processes, files and the network.
    "os", "posix", "nt", "subprocess", "_posixsubprocess", "commands", "pty", "shutil", "sys",
    "multiprocessing", "asyncio", "socket", "_socket", "ssl", "http", "httplib", "urllib", "requests",
    "aiohttp", "ftplib", "smtplib", "webbrowser", "platform.popen", "io.open", "_io.open", "_io.FileIO",
    "builtins.open", "builtins.file",
    // Evaluators and importers.
    "builtins.eval", "builtins.exec", "builtins.execfile", "builtins.compile", "builtins.__import__",
    "builtins.breakpoint", "builtins.input", "builtins.apply", "importlib", "imp", "runpy", "pkgutil",
    "pydoc", "code", "codeop", "pdb", "bdb", "timeit", "trace", "profile", "cProfile", "ctypes", "_ctypes",
    "pip", "ensurepip", "venv", "types.CodeType", "types.FunctionType",
    // Ways to reach those without naming them.
    "builtins.getattr", "builtins.setattr", "builtins.globals", "builtins.vars",
    "operator.attrgetter", "operator.methodcaller", "_operator.attrgetter", "_operator.methodcaller",
    // Loaders of further pickles and code.
    "pickle", "_pickle", "cPickle", "marshal", "dill", "cloudpickle", "joblib.load", "numpy.load",
    "numpy.testing", "numpy.f2py", "pandas.read_pickle", "torch.load", "torch.serialization.load",
    "torch.hub", "torch.jit.load", "torch.utils.cpp_extension", "torch.utils.collect_env",
];

pub fn names(graph: &Graph) -> Vec<String> {
    let name = |node: &Node| {
        if let Node::Global(global) = node { Some(global_name(global)) } else { None }
    };
    let is_dangerous = |name: &String| {
        DANGEROUS.iter().any(|known| name == known || key::under(name, known).is_some())
    };
    graph.nodes().iter().filter_map(name).filter(is_dangerous).collect()
}
