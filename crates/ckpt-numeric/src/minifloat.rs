//! Floats of 8 bits and fewer, as tables worked out from a description of their fields.

use crate::DType;
use crate::unbounded::power_of_two;

pub const E4M3: &[f32; 256] = &table(4, 3, 7, Specials::AllOnes);

/// The value of each code, if `dtype` is a minifloat.
pub fn levels(dtype: DType) -> Option<&'static [f32]> {
    Some(match dtype {
        DType::F8_E4M3 => E4M3,
        DType::F8_E5M2 => &const { table::<256>(5, 2, 15, Specials::Ieee) },
        DType::F8_E4M3FNUZ => &const { table::<256>(4, 3, 8, Specials::NegativeZero) },
        DType::F8_E5M2FNUZ => &const { table::<256>(5, 2, 16, Specials::NegativeZero) },
        DType::F8_E8M0 => &const { table::<256>(8, 0, 127, Specials::AllOnes) },
        DType::F8_E5M3FNU => &const { table::<256>(5, 3, 15, Specials::AllOnes) },
        DType::F6_E2M3 => &const { table::<64>(2, 3, 1, Specials::None) },
        DType::F6_E3M2 => &const { table::<64>(3, 2, 3, Specials::None) },
        DType::F4 => &const { table::<16>(2, 1, 1, Specials::None) },
        _ => return None,
    })
}

const fn table<const CODES: usize>(
    exponent_bits: u32,
    mantissa_bits: u32,
    bias: i32,
    specials: Specials,
) -> [f32; CODES] {
    let format = Minifloat { exponent_bits, mantissa_bits, bias, specials };
    let mut levels = [0.0; CODES];
    let mut code = 0;
    while code < CODES {
        levels[code] = format.value(code as u32);
        code += 1;
    }
    levels
}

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
struct Minifloat {
    exponent_bits: u32,
    mantissa_bits: u32,
    bias: i32,
    specials: Specials,
}

impl Minifloat {
    const fn value(self, code: u32) -> f32 {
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
        sign * (significand as f64 * power_of_two(power)) as f32
    }
}

const fn ones(bits: u32) -> u32 {
    (1 << bits) - 1
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::floats_of;

    #[test]
    fn e4m3_is_finite_up_to_448() {
        let found = floats_of(DType::F8_E4M3, &[0x7E, 0x01, 0xD1, 0x7F]);
        assert_eq!(found[..3], [448.0, 1.0 / 512.0, -9.0]);
        assert!(found[3].is_nan());
    }

    #[test]
    fn e5m2_has_infinities() {
        assert_eq!(floats_of(DType::F8_E5M2, &[0x7B, 0xFC]), [57344.0, f32::NEG_INFINITY]);
    }

    #[test]
    fn narrow_fields_start_at_the_low_bits() {
        assert_eq!(floats_of(DType::F4, &[0xF1]), [0.5, -6.0]);
        assert_eq!(floats_of(DType::F6_E2M3, &[0x5F, 0x00, 0xFC]), [7.5, 0.125, 0.0, -7.5]);
    }
}
