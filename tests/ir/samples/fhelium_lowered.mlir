builtin.module attributes {fhelium.schema_version = "1", fhelium.dialect_version = "0.1", fhelium.input_names = ["u", "gain"]} {
  func.func @main(%u: !fhelium.encrypted<{}>, %gain: !fhelium.message<{role = "message"}>) -> !fhelium.encrypted<{}> {
    %mul_plaintext = "fhelium.ckks.prepare.multiply.message"(%gain, %u) {operation = "multiply", source_role = "message", scale_mode = "default_scale"} : (!fhelium.message<{role = "message"}>, !fhelium.encrypted<{}>) -> !fhelium.plaintext<{}>
    %mul_lhs_ntt = "fhelium.ckks.to_ntt"(%u) : (!fhelium.encrypted<{}>) -> !fhelium.encrypted<{}>
    %mul = "fhelium.ckks.multiply_plaintext"(%mul_lhs_ntt, %mul_plaintext) {plaintext_prepared = true, scale_mode = "default_scale", rescale_condition = "always"} : (!fhelium.encrypted<{}>, !fhelium.plaintext<{}>) -> !fhelium.encrypted<{}>
    %mul_coefficient = "fhelium.ckks.from_ntt"(%mul) : (!fhelium.encrypted<{}>) -> !fhelium.encrypted<{}>
    %mul_rescaled = "fhelium.ckks.rescale"(%mul_coefficient) {condition = "always"} : (!fhelium.encrypted<{}>) -> !fhelium.encrypted<{}>
    %roll = "fhelium.ckks.rotate"(%u) {shift = 2 : i64, dimension = -1 : i64} : (!fhelium.encrypted<{}>) -> !fhelium.encrypted<{}>
    %mul_1 = "fhelium.ckks.multiply"(%mul_rescaled, %roll) {multiply_ntt_transitions_inserted = true} : (!fhelium.encrypted<{}>, !fhelium.encrypted<{}>) -> !fhelium.encrypted<{}>
    %mul_relinearized = "fhelium.ckks.relinearize"(%mul_1) {rescale_condition = "always"} : (!fhelium.encrypted<{}>) -> !fhelium.encrypted<{}>
    %mul_relinearized_rescaled = "fhelium.ckks.rescale"(%mul_relinearized) {condition = "always"} : (!fhelium.encrypted<{}>) -> !fhelium.encrypted<{}>
    %literal = "fhelium.constant"() {fhelium.literal = "-2"} : () -> !fhelium.message<{role = "static"}>
    %add_plaintext = "fhelium.ckks.prepare.add.static"(%literal, %mul_relinearized_rescaled) {operation = "add", source_role = "static", scale_mode = "ciphertext_scale"} : (!fhelium.message<{role = "static"}>, !fhelium.encrypted<{}>) -> !fhelium.plaintext<{}>
    %add = "fhelium.ckks.add_plaintext"(%mul_relinearized_rescaled, %add_plaintext) : (!fhelium.encrypted<{}>, !fhelium.plaintext<{}>) -> !fhelium.encrypted<{}>
    func.return %add : !fhelium.encrypted<{}>
  }
}
