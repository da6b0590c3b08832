/* A panic prints its message and aborts, and there are no tables to unwind by. These let the unwinder go. */
_Unwind_Backtrace = abort;
_Unwind_GetDataRelBase = abort;
_Unwind_GetIP = abort;
_Unwind_GetIPInfo = abort;
_Unwind_GetLanguageSpecificData = abort;
_Unwind_GetRegionStart = abort;
_Unwind_GetTextRelBase = abort;
_Unwind_SetGR = abort;
_Unwind_SetIP = abort;

/* Sorted, constants need no padding between them. */
SECTIONS {
    .rodata : { *(SORT_BY_ALIGNMENT(.rodata*)) }
} INSERT BEFORE .eh_frame_hdr;

/* The kernel maps a program 64 KiB at a time, so code that a box never runs costs it memory unless it
   lies together. This adds to the linker's default layout. The patterns are parts of mangled Rust
   paths, in which each name follows its length, and the first that matches wins. */
SECTIONS {
    /DISCARD/ : { *(.eh_frame .comment) }
    /* Equal functions are merged, so these may serve the daemon whichever type they are named after. */
    .text.shared : {
        *(.text.*3ptr13drop_in_place* .text.*5alloc7raw_vec* .text._RNv*5alloc3vec*3Vec*)
        *(.text.*7Display3fmt* .text.*26swap_nonoverlapping_chunks* .text.*9call_once*)
        *(.text.*4Drop4drop* .text.*9size_hint*)
    }
    .text.optional : {
        *(.text.*8presence4node* .text.*3api4node* .text.*9transport6tunnel*)
        *(.text.*7handoff5proxy* .text.*7handoff8webhooks* .text.*7handoff6tokens* .text.*6daemon5extra*)
        *(.text.*6keylet7metrics* .text.*6Reader11certificate* .text.*3sys7process* .text.*13async_process*5Child*)
        *(.text.*6client5tls12* .text.*6client3ech* .text.*18ClientHelloPayload*4read .text.*6webpki3crl*)
        /* ChaCha20 is preferred to AES, and a box's own key is ECDSA. */
        *aes*.o(.text .text.*) *ghash*.o(.text) *(.text.*4aead3aes* .text.*4aead7aes_gcm* .text.*4aead3gcm*)
        *(.text.*x25519_sc_muladd .text.*x25519_sc_reduce .text.*_scalarmult_vartime .text.*7ed25519*)
    }
    .text.commands : {
        *(.text.*6doctor* .text.*4join9discovery* .text.*4join8patience* .text.*5Agent4join* .text.*5Agent5adopt*)
        *(.text.*3cli4join* .text.*3cli6attend* .text.*3cli6status* .text.*3cli10credential* .text.*3cli5reset*)
        *(.text.*3cli5proxy* .text.*3cli6rotate* .text.*6output13help_template* .text.*12clap_builder5error*)
    }
    .text.cluster : {
        *(.text.*6keylet7cluster* .text.*_7cluster* .text.*3api4rbac* .text.*3api8approval* .text.*3pki9submitted*)
        *(.text.*3api15bootstrap_token* .text.*3cli5admin* .text.*3cli7cluster* .text.*3cli10controller*)
        *(.text.*3cli5fleet* .text.*3cli11signing_key* .text.*3cli5token* .text.*3cli5trust*)
    }
} INSERT AFTER .text;
