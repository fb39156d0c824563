//! The schemes of the compressed-tensors format that we write, and what a config says of each.
//!
//! They are its presets that need no calibration data.

use ckpt_numeric::Codes;
use serde_json::json;

/// The side of a square of weights that share a scale.
const BLOCK: u64 = 128;
/// The modules of all experts, as a config names them.
pub const EXPERTS: &str = r"re:.*\.experts(\..*)?$";

#[derive(Clone, Copy)]
pub struct Scheme {
    pub name: &'static str,
    pub(super) codes: Codes,
    pub(super) sharing: ScaleSharing,
    pub(super) scale: Scale,
    /// What the config calls the way that it is stored.
    format: &'static str,
}

/// The weights that have one scale.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum ScaleSharing {
    Row,
    Block,
    /// So many in a row.
    Group(u64),
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Scale {
    /// In the dtype that the model computes in.
    Float,
    /// An 8-bit float, which is divided by one number for the whole matrix.
    E4M3,
    /// The exponent of a power of two.
    E8M0,
}

impl Scheme {
    pub const ALL: [Self; 6] = [
        Self::new("fp8", Codes::E4M3, ScaleSharing::Row, Scale::Float, "float-quantized"),
        Self::new("fp8-block", Codes::E4M3, ScaleSharing::Block, Scale::Float, "float-quantized"),
        Self::new("int8", Codes::Int8, ScaleSharing::Row, Scale::Float, "pack-quantized"),
        Self::new("int4", Codes::Int4, ScaleSharing::Group(128), Scale::Float, "pack-quantized"),
        Self::new(
            "nvfp4",
            Codes::E2M1,
            ScaleSharing::Group(16),
            Scale::E4M3,
            "nvfp4-pack-quantized",
        ),
        Self::new(
            "mxfp4",
            Codes::E2M1,
            ScaleSharing::Group(32),
            Scale::E8M0,
            "mxfp4-pack-quantized",
        ),
    ];

    const fn new(
        name: &'static str,
        codes: Codes,
        sharing: ScaleSharing,
        scale: Scale,
        format: &'static str,
    ) -> Self {
        Self { name, codes, sharing, scale, format }
    }

    pub fn named(name: &str) -> Option<Self> {
        let name = name.replace('_', "-");
        Self::ALL.into_iter().find(|scheme| scheme.name.eq_ignore_ascii_case(&name))
    }

    /// With the largest groups that take as many as any of the matrices with these `widths`.
    pub fn fitted(self, widths: &[u64]) -> Self {
        if self.codes != Codes::Int4 {
            return self;
        }
        // The sizes that vLLM has kernels for.
        let candidates =
            [32, 64, 128].map(|size| Self { sharing: ScaleSharing::Group(size), ..self });
        let taken = |scheme: &Self| widths.iter().filter(|width| scheme.takes(**width)).count();
        candidates.into_iter().max_by_key(taken).unwrap_or(self)
    }

    /// What the length of a matrix's rows must be a multiple of.
    pub fn step(self) -> u64 {
        match (self.sharing, self.codes) {
            (ScaleSharing::Row, Codes::E4M3) => 1,
            (ScaleSharing::Row, packed) => 32 / packed.bits(),
            (ScaleSharing::Block, _) => BLOCK,
            (ScaleSharing::Group(size), _) => size,
        }
    }

    pub fn takes(self, width: u64) -> bool {
        width.is_multiple_of(self.step())
    }

    /// The rows and columns that share a scale, in a matrix of this width.
    pub(super) fn tile(self, width: u64) -> [u64; 2] {
        match self.sharing {
            ScaleSharing::Row => [1, width],
            ScaleSharing::Block => [BLOCK, BLOCK],
            ScaleSharing::Group(size) => [1, size],
        }
    }

    /// Whether compressed-tensors decodes it to BF16, whatever the type of the model.
    pub fn decodes_to_bf16(self) -> bool {
        self.codes == Codes::E2M1
    }

    /// What experts get. transformers takes their FP8 scales only by row.
    pub fn for_experts(self) -> Self {
        if self.sharing == ScaleSharing::Block { Self::ALL[0] } else { self }
    }

    /// The `quantization_config` of a model whose linear layers have it, but for the `ignored`.
    pub fn config(self, ignored: &[String], has_experts: bool) -> serde_json::Value {
        let mut groups = json!({ "group_0": self.group("Linear") });
        if has_experts && self.for_experts().name != self.name {
            groups["group_1"] = self.for_experts().group(EXPERTS);
        }
        json!({
            "quant_method": "compressed-tensors",
            "format": self.format,
            "quantization_status": "compressed",
            "config_groups": groups,
            "ignore": ignored,
            "kv_cache_scheme": null,
        })
    }

    fn group(self, target: &str) -> serde_json::Value {
        let is_float = matches!(self.codes, Codes::E4M3 | Codes::E2M1);
        let arguments = |strategy: &str, is_dynamic: bool| {
            json!({
                "num_bits": self.codes.bits(),
                "type": if is_float { "float" } else { "int" },
                "symmetric": true,
                "dynamic": is_dynamic,
                "strategy": strategy,
            })
        };
        let with = |mut arguments: serde_json::Value, name: &str, value: serde_json::Value| {
            arguments[name] = value;
            arguments
        };
        let in_groups = |strategy, is_dynamic, size: u64| {
            with(arguments(strategy, is_dynamic), "group_size", size.into())
        };
        let weights = match (self.sharing, self.scale) {
            (ScaleSharing::Row, _) => arguments("channel", false),
            (ScaleSharing::Block, _) => {
                with(arguments("block", false), "block_structure", json!([BLOCK, BLOCK]))
            }
            (ScaleSharing::Group(size), Scale::Float) => in_groups("group", false, size),
            (ScaleSharing::Group(size), Scale::E4M3) => with(
                in_groups("tensor_group", false, size),
                "scale_dtype",
                "torch.float8_e4m3fn".into(),
            ),
            (ScaleSharing::Group(size), Scale::E8M0) => {
                with(in_groups("group", false, size), "scale_dtype", "torch.uint8".into())
            }
        };
        // FP8's range has room for outliers, so inputs are scaled as they come. Other types would need data.
        let inputs = match (self.codes, self.sharing) {
            (Codes::E4M3, ScaleSharing::Block) => Some(in_groups("group", true, BLOCK)),
            (Codes::E4M3, _) => Some(arguments("token", true)),
            _ => None,
        };
        json!({
            "targets": [target],
            "format": self.format,
            "weights": weights,
            "input_activations": inputs,
            "output_activations": null,
        })
    }
}
