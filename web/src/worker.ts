import { serve } from "./backend.js";

serve(self as unknown as MessagePort);
