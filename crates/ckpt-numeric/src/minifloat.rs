//! Floats of 8 bits and fewer, decoded from a description of their fields.

use crate::DType;

/// Which bit patterns are not finite numbers.
#[derive(Clone, Copy)]
enum Specials {
    None,
    /// As in IEEE 754: the top exponent holds the infinities and NaNs.
    Ieee,
    /// NaN has every exponent and mantissa bit set.
    AllOnes,
    /// NaN takes the place of negative zero.
    NegativeZero,
}

#[derive(Clone, Copy)]
pub struct Minifloat {
    bits: u32,
    exponent_bits: u32,
    mantissa_bits: u32,
    bias: i32,
    specials: Specials,
}

impl Minifloat {
    pub fn of(dtype: DType) -> Option<Self> {
        let (bits, exponent_bits, mantissa_bits, bias, specials) = match dtype {
            DType::F8_E4M3 => (8, 4, 3, 7, Specials::AllOnes),
            DType::F8_E5M2 => (8, 5, 2, 15, Specials::Ieee),
            DType::F8_E4M3FNUZ => (8, 4, 3, 8, Specials::NegativeZero),
            DType::F8_E5M2FNUZ => (8, 5, 2, 16, Specials::NegativeZero),
            DType::F8_E8M0 => (8, 8, 0, 127, Specials::AllOnes),
            DType::F8_E5M3FNU => (8, 5, 3, 15, Specials::AllOnes),
            DType::F6_E2M3 => (6, 2, 3, 1, Specials::None),
            DType::F6_E3M2 => (6, 3, 2, 3, Specials::None),
            DType::F4 => (4, 2, 1, 1, Specials::None),
            _ => return None,
        };
        Some(Self { bits, exponent_bits, mantissa_bits, bias, specials })
    }

    /// The values in `bytes`, whose fields are packed from the lowest bit up.
    pub fn values(self, bytes: &[u8]) -> impl Iterator<Item = f32> {
        let bits = self.bits as usize;
        (0..bytes.len() * 8 / bits).map(move |index| {
            let (at, shift) = (index * bits / 8, index * bits % 8);
            let pair = u16::from_le_bytes([bytes[at], bytes.get(at + 1).copied().unwrap_or(0)]);
            self.value(u32::from(pair >> shift) & ones(self.bits))
        })
    }

    fn value(self, code: u32) -> f32 {
        let magnitude_bits = self.exponent_bits + self.mantissa_bits;
        let magnitude = code & ones(magnitude_bits);
        let sign = if code >> magnitude_bits == 1 { -1.0 } else { 1.0 };
        let (exponent, mantissa) =
            (magnitude >> self.mantissa_bits, code & ones(self.mantissa_bits));
        match self.specials {
            Specials::Ieee if exponent == ones(self.exponent_bits) => {
                return if mantissa == 0 { sign * f32::INFINITY } else { f32::NAN };
            }
            Specials::AllOnes if magnitude == ones(magnitude_bits) => return f32::NAN,
            Specials::NegativeZero if magnitude == 0 && sign < 0.0 => return f32::NAN,
            _ => {}
        }
        // With no mantissa there are no subnormals, and no zero either.
        let subnormal = exponent == 0 && self.mantissa_bits > 0;
        let significand =
            if subnormal { mantissa << 1 } else { mantissa | 1 << self.mantissa_bits };
        let power = exponent as i32 - self.bias - self.mantissa_bits as i32;
        sign * (f64::from(significand) * 2f64.powi(power)) as f32
    }
}

fn ones(bits: u32) -> u32 {
    (1 << bits) - 1
}

#[cfg(test)]
mod tests {
    use super::*;

    fn values(dtype: DType, bytes: &[u8]) -> Vec<f32> {
        Minifloat::of(dtype).unwrap().values(bytes).collect()
    }

    #[test]
    fn e4m3_is_finite_up_to_448() {
        let found = values(DType::F8_E4M3, &[0x7E, 0x01, 0xD1, 0x7F]);
        assert_eq!(found[..3], [448.0, 1.0 / 512.0, -9.0]);
        assert!(found[3].is_nan());
    }

    #[test]
    fn e5m2_has_infinities() {
        assert_eq!(values(DType::F8_E5M2, &[0x7B, 0xFC]), [57344.0, f32::NEG_INFINITY]);
    }

    #[test]
    fn narrow_fields_start_at_the_low_bits() {
        assert_eq!(values(DType::F4, &[0xF1]), [0.5, -6.0]);
        assert_eq!(values(DType::F6_E2M3, &[0x5F, 0x00, 0xFC]), [7.5, 0.125, 0.0, -7.5]);
    }
}
