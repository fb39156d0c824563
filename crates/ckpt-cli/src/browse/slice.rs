//! Stepping through the slices of a tensor.

/// The slice `distance` steps from `slice`, whose single indices count as an odometer does.
///
/// The whole tensor, `""`, comes before its first matrix, or before its first row if it is one.
pub fn stepped(slice: &str, shape: &[u64], distance: i64) -> Option<String> {
    if slice.is_empty() {
        let leading = shape.len().saturating_sub(2).max(1);
        return (distance > 0 && shape.len() > 1).then(|| vec!["0"; leading].join(", "));
    }
    let mut parts: Vec<String> =
        slice.trim_end_matches([',', ' ']).split(',').map(|part| part.trim().to_owned()).collect();
    let len = parts.len();
    let ellipsis = parts.iter().position(|part| part == "...");
    let mut carry = i128::from(distance);
    let mut has_an_index = false;
    for (at, part) in parts.iter_mut().enumerate().rev() {
        let Ok(index) = part.parse::<i128>() else { continue };
        let axis = match ellipsis {
            Some(ellipsis) if at > ellipsis => (shape.len() + at).checked_sub(len)?,
            _ => at,
        };
        let size = i128::from(*shape.get(axis)?);
        let sum = index.checked_rem_euclid(size)? + carry;
        *part = sum.rem_euclid(size).to_string();
        carry = sum.div_euclid(size);
        has_an_index = true;
    }
    match carry {
        0 => Some(parts.join(", ")),
        ..0 if has_an_index => Some(String::new()),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn steps_go_through_every_matrix_and_back_to_the_whole() {
        let walk = |from: &str, distance| -> Vec<String> {
            let step = |slice: &String| stepped(slice, &[2, 2, 7, 7], distance);
            std::iter::successors(Some(from.to_owned()), step).collect()
        };
        assert_eq!(walk("", 1), ["", "0, 0", "0, 1", "1, 0", "1, 1"]);
        assert_eq!(walk("1,0", -1), ["1,0", "0, 1", "0, 0", ""]);
    }

    #[test]
    fn ranges_stay_and_an_ellipsis_moves_the_axes() {
        assert_eq!(stepped("..., 0, 1:3, -1", &[9, 2, 5, 4], 1).unwrap(), "..., 1, 1:3, 0");
        assert_eq!(stepped("1:3", &[9], 1), None);
        assert_eq!(stepped("", &[9], 1), None);
    }
}
