// RUN: ringloom opt %s -p insert-plaintext-preparation | filecheck %s
!e = !ringloom.encrypted<{}>
!m = !ringloom.message<{}>
!s = !ringloom.message<{role = "static"}>
!p = !ringloom.plaintext<{}>

// CHECK-LABEL: @main
// CHECK: %[[W:.*]] = ringloom.ckks.prepare.multiply.message(%w, %x) {operation = "multiply", source_role = "message", scale_mode = "default_scale"}
// CHECK-NEXT: %a = ringloom.logical.multiply(%x, %[[W]])
// CHECK-NEXT: ringloom.ckks.prepare.multiply.plaintext(%p, %x) {{.*}}"runtime_plaintext_scale"
// CHECK: %[[MINUS:.*]] = ringloom.constant() {ringloom.literal = "-0.5"}
// CHECK-NEXT: %[[HALF:.*]] = ringloom.ckks.prepare.add.static(%[[MINUS]], %x) {{.*}}"ciphertext_scale"
// CHECK-NEXT: %c = ringloom.logical.add(%x, %[[HALF]])
// CHECK-NEXT: %[[NEGATED:.*]] = ringloom.logical.negate(%x)
// CHECK-NEXT: ringloom.ckks.prepare.add.message(%w, %[[NEGATED]])
// CHECK-NEXT: %d = ringloom.logical.add(%[[NEGATED]],
func.func @main(%x: !e, %w: !m, %p: !p) {
  %half = ringloom.constant() {ringloom.literal = "0.5"} : !s
  %a = ringloom.logical.multiply(%w, %x) : !e
  %b = ringloom.logical.multiply(%x, %p) : !e
  %c = ringloom.logical.subtract(%x, %half) : !e
  %d = ringloom.logical.subtract(%w, %x) : !e
  func.return
}
