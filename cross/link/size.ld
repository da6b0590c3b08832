/* The fixed part of the release's linker script. cross/src/dist/linker_script.rs adds the rest. */

/* A panic aborts, so nothing unwinds. These keep the unwinder from being linked. */
_Unwind_Backtrace = abort;
_Unwind_GetDataRelBase = abort;
_Unwind_GetIP = abort;
_Unwind_GetIPInfo = abort;
_Unwind_GetLanguageSpecificData = abort;
_Unwind_GetRegionStart = abort;
_Unwind_GetTextRelBase = abort;
_Unwind_SetGR = abort;
_Unwind_SetIP = abort;
_Unwind_VRS_Get = abort;
_Unwind_VRS_Set = abort;
__aeabi_unwind_cpp_pr0 = abort;
__aeabi_unwind_cpp_pr1 = abort;
__aeabi_unwind_cpp_pr2 = abort;
__gnu_unwind_frame = abort;

/* Threads go without names, since musl's function for that brings in all of printf. Any harmless call will do. */
pthread_setname_np = getpid;

/* Nothing reads the unwind tables of the C and assembly code either. */
SECTIONS {
    /DISCARD/ : { *(.eh_frame .comment .ARM.exidx* .ARM.extab*) }
} INSERT AFTER .text;
