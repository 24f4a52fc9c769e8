SELECT auditor.look();
