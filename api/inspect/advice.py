"""What to do about each kind of graph break."""

import re

# The first pattern that is found in a reason applies.
_ADVICE = {
    r"around its compiled modules": "Nothing, unless much of its time is spent between the modules.",
    r"TRACEFUSE_DISABLE": "Unset the variable.",
    r"set_stance": 'Go back to torch.compiler.set_stance("default").',
    r"torch\.compiler\.disable": "Remove the decorator if it was only meant for Dynamo.",
    r"^Dynamo": "Use tracefuse.jit in place of torch.compile: it follows Python that Dynamo cannot.",
    r"changed state while it was recorded": "Call it again: a cache is filled only once.",
    r"one graph while it takes the path": "Nothing, as long as its calls keep to that path.",
    r"single layers|its graphs gain less": "Move the work into `forward`, or into one larger submodule.",
    r"\b(rand\w*|choices?|uniform|gauss|shuffle|sample)[.(].* replayed|is a (Random\w*|Generator),": (
        "Draw the number outside and pass it in, or draw a tensor with torch and select with torch.where."
    ),
    r"(print\(\)|logging) cannot be replayed": "Return the value, and print or log it outside.",
    r"cannot be replayed": "Move this call out of the compiled function, and pass in what it returns.",
    r"values in a tensor .*(index|nonzero|masked_select|unique)": (
        "Keep sizes independent of the data: use torch.where or a mask in place of selecting elements."
    ),
    r"values in a tensor|tensor's float value": (
        "Keep the value in a tensor, with torch.where, torch.cond or torch.while_loop, or read it outside."
    ),
    r"cannot be guarded": "Keep this object outside, and pass in tensors and plain values.",
    r"each call changes": "Return the value, and update this state outside.",
    r"guard keeps failing": "Make what changes a tensor, or keep it to a few values.",
    r"no fake implementation": "Give the operator one with torch.library.register_fake.",
    r"the limit of": "Compile the body of the loop, or a smaller part, and call that.",
    r"mode is active|is active|is recording": "Call the compiled function outside that context.",
    r"tracefuse failed": "Report it, with the script that the warning names.",
}
_OTHERWISE = "Move this line out of the compiled function, or compile the parts on either side of it."


def advice_for(reason: str) -> str:
    return next((advice for pattern, advice in _ADVICE.items() if re.search(pattern, reason)), _OTHERWISE)
