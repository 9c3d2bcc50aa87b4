// RUN: ringloom opt %s -p assign-ckks-states,lower-message-preparation --config 'log_n=5 max_depth=2 security=none' | filecheck %s
!e = !ringloom.encrypted<{}>
!m = !ringloom.message<{}>
!p = !ringloom.plaintext<{}>

!fresh = !ringloom.encrypted<{depth = 0, components = 2, scale = 1048576.0, mine = 1}>

// CHECK-LABEL: @main
// CHECK-NEXT: %p = ringloom.ckks.encode(%w) {depth = 0, scale = 1048576.0, broadcast = true}
// CHECK-NEXT: %a = {{.*}}encrypted<{components = 2, depth = 0, domain = "ntt", mine = 2, scale = 1048576.0}>
// CHECK-NEXT: %b = {{.*}}encrypted<{components = 3, depth = 0, domain = "ntt", scale = 1099511627776.0}>
// CHECK-NEXT: %c = {{.*}}encrypted<{components = 3, domain = "ntt"}>
// CHECK-NEXT: %waiting = ringloom.ckks.prepare.add.message(%w, %open)
func.func @main(%x: !fresh, %w: !m, %open: !e) -> !e {
  %p = ringloom.ckks.prepare.add.message(%w, %x) {operation = "add", source_role = "message", scale_mode = "ciphertext_scale"} : !p
  %a = ringloom.ckks.add_plaintext(%x, %p) : !ringloom.encrypted<{mine = 2}>
  %b = ringloom.ckks.multiply(%a, %x) : !e
  %c = ringloom.ckks.multiply(%a, %open) : !e
  %waiting = ringloom.ckks.prepare.add.message(%w, %open) {operation = "add", source_role = "message", scale_mode = "ciphertext_scale"} : !p
  func.return %c : !e
}
