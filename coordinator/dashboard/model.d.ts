// The JSON API's answers, as src/admin/model/mod.rs defines them.

export type State = "open" | "committed" | "rolling_back" | "stopped" | "in_doubt" | "rolled_back";
export type Choice = "keep_current" | "restore";

export interface Session {
  role: "admin" | "viewer";
  node: number;
  version: string;
}

export interface Page<T> {
  total: number;
  items: T[];
}

export interface Cluster {
  id: string | null;
  leader: number | null;
  answered_by: number;
  nodes: ClusterNode[];
}

export interface ClusterNode {
  id: number;
  address: string;
  role: "leader" | "follower" | "learner" | "unknown";
  reachable: boolean | null;
  lag: number | null;
}

export interface Overview {
  counts: { open: number; rolling_back: number; stopped: number; in_doubt: number; locks: number; waiters: number };
  attention: Page<Concern>;
  sample_ms: number;
  samples: (Sample | null)[];
}

export interface Sample {
  committed: number;
  rolled_back: number;
  p50_ms: number | null;
  p99_ms: number | null;
}

export interface Concern {
  kind: "stopped" | "in_doubt" | "no_service" | "retrying" | "long_open";
  transaction: Summary;
  detail: string;
}

export interface DatabaseName {
  id: string;
  label: string;
}

export interface Database extends DatabaseName {
  services: { name: string; role: string; writable: boolean; instances: number }[];
  transactions: number;
  locks: number;
  awaiting_undo: number;
  unsettled: boolean;
}

export interface Summary {
  xid: string;
  name: string;
  service: string;
  state: State;
  age_ms: number;
  duration_ms: number | null;
  databases: DatabaseName[];
  branches: number;
  locks: number;
  waiting: boolean;
  blocking: number;
  cause: { kind: string; detail: string } | null;
}

export interface Transaction extends Summary {
  trace_id: string | null;
  deadline_in_ms: number | null;
  timeline: TimelineEvent[];
  parts: Part[];
  held: Lock[];
  waits_for: Wait[];
  blocks: Wait[];
  audit: AuditEntry[];
}

export interface TimelineEvent {
  kind: "began" | "branch" | "committed" | "confirmed" | "rollback_decided" | "undone" | "rolled_back";
  after_ms: number;
  detail: string;
}

export interface Part {
  database: DatabaseName;
  step: boolean;
  state: "undecided" | "in_doubt" | "committed" | "undoing" | "confirming" | "waiting" | "no_service" | "stopped" | "finished";
  attempts: number;
  last_error: string | null;
  next_retry_in_ms: number | null;
  stop_reason: string | null;
}

export interface Row {
  database: DatabaseName;
  table: string;
  key: string | null;
  label: string | null;
}

export interface Party {
  xid: string | null;
  name: string;
  state: State | null;
}

export interface Claim extends Party {
  mode: string;
  waited_ms: number | null;
}

export interface Lock extends Row {
  holders: Claim[];
  queue: Claim[];
}

export interface Wait extends Row {
  other: Party;
  waited_ms: number;
}

export interface Contended extends Row {
  waits: number;
}

export interface Locks extends Page<Lock> {
  contended: Contended[];
}

export interface Undo {
  database: DatabaseName;
  error: string | null;
  total: number;
  conflicts: number;
  fingerprint: string;
  statements: Inverse[];
}

export interface Inverse {
  table: string;
  key: string;
  sql: string;
  conflict: string | null;
  existed_before: boolean;
  existed_after: boolean;
  exists_now: boolean;
  columns: Column[];
}

export interface Column {
  name: string;
  before: string | null;
  after: string | null;
  current: string | null;
  conflicts: boolean;
}

export interface AuditEntry {
  number: number;
  at_unix_ms: number;
  action: string;
  xid: string | null;
  subject: string;
  by: string;
  reason: string;
}
