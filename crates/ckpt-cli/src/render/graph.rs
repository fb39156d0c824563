//! A file's graph in words.

use ckpt::{Graph, Port};

use super::units::{counted, grouped};

const MAX_PORTS: usize = 8;
const MAX_OPERATORS: usize = 12;
const OPERATORS_IN_A_LINE: usize = 6;

pub fn facts(graph: &Graph) -> [(&'static str, Vec<String>); 4] {
    let opsets = graph.opsets.iter().map(|(domain, version)| format!("{domain} {version}"));
    [
        ("opset", vec![Vec::from_iter(opsets).join(", ")]),
        ("inputs", ports(&graph.inputs)),
        ("outputs", ports(&graph.outputs)),
        ("operators", operators(graph)),
    ]
}

fn ports(ports: &[Port]) -> Vec<String> {
    let line = |port: &Port| {
        let shape = port.shape.as_ref().map(|axes| format!("[{}]", axes.join(", ")));
        let words = [Some(port.name.clone()), port.dtype.clone(), shape];
        Vec::from_iter(words.into_iter().flatten()).join(" ")
    };
    let more = (ports.len() > MAX_PORTS).then(|| format!("and {} more", ports.len() - MAX_PORTS));
    ports.iter().take(MAX_PORTS).map(line).chain(more).collect()
}

fn operators(graph: &Graph) -> Vec<String> {
    let nodes = counted(graph.operators.values().sum::<u64>() as usize, "node");
    let total = format!("{nodes} of {}", counted(graph.operators.len(), "kind"));
    let commonest = graph.operators.iter().take(MAX_OPERATORS);
    let mut counts =
        Vec::from_iter(commonest.map(|(name, count)| format!("{name} {}", grouped(*count))));
    if graph.operators.len() > MAX_OPERATORS
        && let Some(last) = counts.last_mut()
    {
        last.push_str(", …");
    }
    [total]
        .into_iter()
        .chain(counts.chunks(OPERATORS_IN_A_LINE).map(|line| line.join(", ")))
        .collect()
}
