//! The names that only build data, and what `torch.load(weights_only=True)` lets through.

use ckpt_pickle::{Construction, Graph, Node, NodeId, Survey};

use crate::format::pytorch::builtins::global_name;

/// The names that torch 2.16 allows by default, one a line.
const TORCH_ALLOWS: &str = include_str!("weights_only.txt");
/// The opcodes that its restricted unpickler has.
const TORCH_KNOWS: &[u8] = b"c\x81Rbaesu(t\x85\x86\x87N\x89\x88)]}\x8fJKMGXUQhjqr\x8a\x80.";

/// Each module, with those of its names that run nothing which a pickle could choose.
#[rustfmt::skip]
const INERT: &[(&str, &[&str])] = &[
    ("builtins", &[
        "bool", "bytes", "dict", "float", "frozenset", "int", "list", "long", "object", "range",
        "slice", "str", "tuple", "unicode", "xrange",
    ]),
    ("copyreg", &["_reconstructor"]),
    ("collections", &["defaultdict", "deque"]),
    ("argparse", &["Namespace"]),
    ("types", &["SimpleNamespace"]),
    ("datetime", &["date", "datetime", "time", "timedelta", "timezone"]),
    ("pathlib", &["PosixPath", "PurePosixPath", "PureWindowsPath", "WindowsPath"]),
    ("numpy", &["dtype", "ndarray"]),
    ("numpy.core.multiarray", &["_reconstruct", "scalar"]),
    ("numpy._core.multiarray", &["_reconstruct", "scalar"]),
    ("numpy.core.numeric", &["_frombuffer"]),
    ("numpy._core.numeric", &["_frombuffer"]),
    ("torch.distributed.checkpoint.filesystem", &["_StorageInfo"]),
    ("torch.distributed.checkpoint.metadata", &[
        "BytesStorageMetadata", "ChunkStorageMetadata", "Metadata", "MetadataIndex", "StorageMeta",
        "TensorProperties", "TensorStorageMetadata", "_MEM_FORMAT_ENCODING",
    ]),
    ("torch.distributed._mesh_layout", &["_FlatLayout", "_MeshLayout"]),
    ("torch.distributed.device_mesh", &["DeviceMesh"]),
    ("torch.distributed.tensor", &["DTensor"]),
    ("torch.distributed.tensor._dtensor_spec", &["DTensorSpec", "ShardOrderEntry", "TensorMeta"]),
    ("torch.distributed.tensor.placement_types", &["Partial", "Replicate", "Shard"]),
    ("torch.distributed.checkpoint.planner", &[
        "BytesIOWriteData", "SavePlan", "TensorWriteData", "WriteItem", "WriteItemType",
    ]),
    ("signal", &["Signals"]),
    ("megatron.core.dist_checkpointing.strategies.torch", &["MCoreMetadata", "MCoreSavePlan"]),
    ("megatron.core.enums", &["ModelType"]),
    ("megatron.core.rerun_state_machine", &[
        "RerunDiagnostic", "RerunMode", "RerunState", "RerunValidationStatus",
    ]),
    ("megatron.core.transformer.enums", &[
        "AttnBackend", "AttnMaskType", "AttnType", "CudaGraphModule", "CudaGraphScope",
        "InferenceCudaGraphScope", "LayerType", "ModelType",
    ]),
    ("deepspeed.runtime.fp16.loss_scaler", &["DynamicLossScaler", "LossScaler"]),
    ("deepspeed.runtime.zero.config", &["ZeroStageEnum"]),
    ("deepspeed.utils.tensor_fragment", &["fragment_address"]),
    // Enums.
    ("accelerate.utils.dataclasses", &["DistributedType"]),
    ("transformers.debug_utils", &["DebugOption"]),
    ("transformers.trainer_utils", &[
        "EvaluationStrategy", "FSDPOption", "HubStrategy", "IntervalStrategy", "SaveStrategy",
        "SchedulerType",
    ]),
    ("transformers.training_args", &["OptimizerNames"]),
];

/// The classes of a Trainer's arguments. Their constructors read files and join process groups, but
/// pickle makes one without its constructor, and none has a `__new__` or a `__setstate__`.
const SETTINGS: &[&str] = &[
    "accelerate.state.PartialState",
    "accelerate.utils.dataclasses.DeepSpeedPlugin",
    "transformers.integrations.deepspeed.HfDeepSpeedConfig",
    "transformers.integrations.deepspeed.HfTrainerDeepSpeedConfig",
    "transformers.trainer_pt_utils.AcceleratorConfig",
    "transformers.training_args.TrainingArguments",
    "transformers.training_args_seq2seq.Seq2SeqTrainingArguments",
    "trl.trainer.dpo_config.DPOConfig",
    "trl.trainer.grpo_config.GRPOConfig",
    "trl.trainer.kto_config.KTOConfig",
    "trl.trainer.reward_config.RewardConfig",
    "trl.trainer.rloo_config.RLOOConfig",
    "trl.trainer.sft_config.SFTConfig",
];

/// Whether `name` is a class of settings, which the pickle uses only to make empty objects and fill them.
pub fn is_only_filled_in(graph: &Graph, name: &str) -> bool {
    if !SETTINGS.contains(&name) {
        return false;
    }
    let is_it =
        |id: NodeId| matches!(&graph[id], Node::Global(global) if global_name(global) == name);
    let mut uses = 0usize;
    let mut fillings = 0;
    for node in graph.nodes() {
        node.for_each_edge(|id| uses += usize::from(is_it(id)));
        if let Node::Object(object) = node {
            let is_empty = matches!(&graph[object.args], Node::Tuple(args) if args.is_empty());
            let is_new = object.construction == Construction::New && is_empty;
            fillings += usize::from(is_new && is_it(object.callable));
        }
    }
    uses == fillings && uses > 0
}

fn torch_allows(name: &str) -> bool {
    TORCH_ALLOWS.lines().any(|allowed| allowed == name)
}

pub fn is_inert(name: &str) -> bool {
    let (module, own) = name.rsplit_once('.').unwrap_or_default();
    torch_allows(name) || INERT.iter().any(|row| row.0 == module && row.1.contains(&own))
}

/// Why torch's restricted unpickler would stop at this pickle, if it would.
pub fn refusal(survey: &Survey) -> Option<String> {
    let graph = &survey.graph;
    let of_node = |node: &Node| match node {
        Node::Global(global) => Some(global_name(global))
            .filter(|name| !torch_allows(name))
            .map(|name| format!("{name} is not on its list")),
        Node::Object(object) if !object.appended.is_empty() => {
            Some("it appends to something other than a list".to_owned())
        }
        _ => None,
    };
    graph.nodes().iter().find_map(of_node).or_else(|| {
        let opcode = survey.opcodes.iter().find(|opcode| !TORCH_KNOWS.contains(opcode))?;
        Some(format!("it lacks the opcode {opcode:#04x}, of pickle protocol {}", graph.protocol()))
    })
}
